"""The Hugging Face hub, through its own client."""
