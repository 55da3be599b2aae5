"""The CPU back end: LLVM vector code for this processor, on torch's threads."""
