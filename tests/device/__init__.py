"""The torch back end on another device than the CPU."""
