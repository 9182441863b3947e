name: cyclic
