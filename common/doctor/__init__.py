"""Watch someone else's training loop, and say what is wrong with it. It needs only torch.

Start with visit.py, which decides what happens in each step of the loop.
"""
