"""What an export does to the process around it: the lock, memory and the debug log."""
