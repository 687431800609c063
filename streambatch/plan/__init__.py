"""Every decision about batches, taken on integer tables. Pure NumPy: no torch and no I/O.

    Table --Sampler--> Rows --Batcher--> Jobs --Pass--> steps --Schedule--> epochs, and a Position in them

- sampler.py says which rows are in which window. numbering.py and chunking.py make the rows, series.py and laps.py
  order them, and sizing.py says how many a window gets.
- batches.py turns a window's rows into batches. Its details are in order.py, cut.py, lines.py, copies.py and tuples.py.
- passes.py gives the batches of a pass to steps (deal.py). length.py and quotas.py keep their number constant, and
  rest.py knows what is left after a stop.
- schedule.py maps epochs onto passes, and mix/ does so for sources with weights. position.py holds a place in them,
  and identity.py knows its sources again.
- rolling.py stands in for all but the batcher where a stream cannot be planned ahead.

table.py, rows.py and jobs.py have what they hand on. recipe.py, limits.py and packing.py have the options.
"""
