"""All-reduce and broadcast under gloo, by whichever method was measured to be the fastest."""
