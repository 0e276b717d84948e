moiety_add_part(cuda absent.cpp)
