"""The situations where engines go wrong and a short prompt never goes."""
