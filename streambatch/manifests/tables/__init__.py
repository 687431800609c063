"""Works out what the columns of a table mean, once for the whole table."""
