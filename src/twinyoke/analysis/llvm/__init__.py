"""From a user's file to parsed LLVM IR and its control flow."""
