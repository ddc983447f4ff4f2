"""python -m gptspeed"""

from importlib import import_module

if __name__ == "__main__":
    import_module("gptspeed.scripts.cli").main()
