"""From users' files to pairs of tokens: sources, containers, schemas, the tokeniser and a cache."""
