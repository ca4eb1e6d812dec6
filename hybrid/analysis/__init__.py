"""Facts about a program: ranges, accesses, dependences and liveness. The only code that knows isl."""
