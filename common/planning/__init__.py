"""From Options and a machine to a Plan: the model, the batch, the memory and the speed-ups."""
