"""Every decision about batches, taken on integer tables. Pure NumPy: no torch and no I/O.

    Table --Sampler--> Rows --Batcher--> Jobs --Pass--> steps --Schedule--> epochs, and a Position in them

- sampler.py says which rows are in which window. Its details are in numbering.py and chunking.py.
- batches.py turns a window's rows into batches. Its details are in order.py, cut.py and lines.py.
- passes.py counts the batches of a pass, gives them to steps (deal.py), and knows what is left after a stop.
- schedule.py maps epochs onto passes. position.py holds a place in them, and its stored form.
- rolling.py stands in for all but the batcher where a stream cannot be planned ahead.

rows.py has the tables that they hand on. recipe.py, limits.py and packing.py have the options.
"""
