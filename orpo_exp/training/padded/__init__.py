"""The padded layout: a row for each answer. It is the plain reference for the packed one."""
