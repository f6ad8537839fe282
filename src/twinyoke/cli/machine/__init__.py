"""`twinyoke bench`, `calibrate` and `doctor`: the commands that examine this machine."""
