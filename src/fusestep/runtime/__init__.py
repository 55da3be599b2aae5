"""Runs schedules on parameters: which memory each kernel gets, whether that is safe, and in what order."""
