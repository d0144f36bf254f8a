"""These modules manage what an export does to the process: the lock, patches, random numbers and memory."""
