"""A stand-in for NVIDIA's driver, `libcuda.so.1`, that runs each kernel's real PTX on the CPU.

    device.py       poses as a GPU, and gives the library each kernel that is loaded
    compiler.py     builds the library and the kernels, with the system's C and C++ compilers
    syntax.py, translation.py, arithmetic.py, effects.py    from PTX to C
    driver.cpp, streams.cpp, memory.cpp, launches.cpp       the driver's calls
    machine.cpp     threads, the instructions at which they meet, and the checks on memory
    arithmetic.cpp  rounding, conversions and bit fields
    kernels.py      runs one kernel on NumPy arrays, without our runtime
    libraries.py    stand-ins for torch's and CuPy's arrays on the emulated device

The instructions follow the PTX manual, and share no code with the code generator or the simulator.
"""
