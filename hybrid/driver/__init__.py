"""The pipeline from a program to a build, the cache of builds, and tuning."""
