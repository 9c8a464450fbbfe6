path: google/flan-t5-small
