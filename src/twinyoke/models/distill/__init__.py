"""Train tails, linear heads and adapters toward the original. docs/distilling.md describes the method."""
