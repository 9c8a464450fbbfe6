name: orpo
