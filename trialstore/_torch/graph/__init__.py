"""Find, watch, save and restore whatever a loop changes in the objects that it can reach.

The code before a loop runs again at each resume, and builds the same objects. So an object is known
by its *address*, the way to it from a variable as the loop starts, and only changes are saved:

1. `preexisting` notes the objects that are older than the run. They are *shared*, and left alone.
2. `baseline` notes what each object holds as the loop starts.
3. `survey` compares the objects with that, and gives a *patch* for each that has changed. In a
   patch, `describe` puts an address for an old object, and plain data for one that the loop made.
4. On a resume, `patching` applies the patches to the new objects in place, and `rebuild` makes
   the loop's objects again.

Objects with a state of their own, such as modules, are *members*. They are found here, and
`objects` saves them.
"""
