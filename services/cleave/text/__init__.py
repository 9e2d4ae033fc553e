"""Text and tokens: the tokenizer, and the forms that models write their replies in."""
