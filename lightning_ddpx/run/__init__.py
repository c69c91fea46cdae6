"""One run on one rank: who takes part in each step, and all else that lasts as long. It needs no Lightning."""
