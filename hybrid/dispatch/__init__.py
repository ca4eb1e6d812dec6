"""From a call of a kernel to one flat `Call`, and from that to its interceptor or its compiled code."""
