"""The benchmark: `python -m benchmarks --help`.

A `Row` (rows.py) is a kernel with its inputs, its reference and its peers, and tables/ holds the rows. A measure
(measures.py) asks one question of any rows. It does so in worker processes (rounds.py, worker.py), where an adapter
(adapters.py) hands the row to one library. On a GPU each row has a process instead (gpu_rounds.py).
"""
