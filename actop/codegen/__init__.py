"""Writing LLVM IR: structured control flow, lowered expressions and stored types."""
