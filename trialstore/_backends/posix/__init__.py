"""A store on a file system, local or shared. Renames, hard links and flocks are known only here."""
