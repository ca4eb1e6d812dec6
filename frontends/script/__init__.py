"""The frontend for hybrid script: plain Python loop nests."""
