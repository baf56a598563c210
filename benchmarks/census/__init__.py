"""The census: which of transformers' model types quantrun takes, and whether it gets them right."""
