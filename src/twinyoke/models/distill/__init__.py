"""Train tails, linear heads and adapters toward the original. docs/models/distilling.md has the method."""
