"""`twinyoke analyze`: what an accelerator would buy a program."""
