"""Works out which old rows a store can do without, and deletes them."""
