"""Files that other tools wrote: `sniff` tells and checks them without torch, and `load` loads."""
