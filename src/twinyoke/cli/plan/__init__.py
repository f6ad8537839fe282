"""`twinyoke plan`: what work is predicted to cost on a machine."""
