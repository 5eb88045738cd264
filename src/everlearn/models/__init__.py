"""Pretrained models: `generator.Generator` is a language model, and `sentence.SentenceEncoder` embeds texts."""
