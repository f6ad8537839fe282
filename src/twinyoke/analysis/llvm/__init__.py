"""From a user's file to parsed LLVM IR. Nothing here knows what work is."""
