"""Small parts that the other packages of `trainers` share."""
