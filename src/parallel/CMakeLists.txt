moiety_add_part(parallel communicator.cpp)
