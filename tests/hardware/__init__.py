"""What `python3 dev.py gpu-test` adds to the other GPU tests. Without a GPU, those that can run on the emulator."""
