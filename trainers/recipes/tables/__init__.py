"""`data: table`: reading, encoding and streaming tables, and predicting from one."""
