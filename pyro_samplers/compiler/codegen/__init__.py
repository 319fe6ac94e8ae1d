"""Writes a scheduled graph as LLVM IR."""
