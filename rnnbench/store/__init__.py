"""The file formats of trials and experiments, with their readers and writers."""
