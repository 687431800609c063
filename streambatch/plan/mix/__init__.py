"""Sources that are mixed by weight, as an endless series of short passes.

Each pass takes the next rows of every source, in the shares that their weights give, until it has a set number of
batches. So nothing is in excess, and between two passes a mix is known by the place of each source alone.

- weights.py turns groups, temperatures and schedules into one weight for each source.
- position.py has the records of where each source stands, and feed.py the rows from there on.
- mixer.py merges those rows, and passes.py cuts them into a pass.
- schedule.py maps epochs onto passes, and state.py stores a position.
"""
