"""What the callbacks for Lightning and Hugging Face are made of."""
