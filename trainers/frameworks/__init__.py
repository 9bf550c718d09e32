"""The internals of the callbacks for Lightning and Hugging Face."""
