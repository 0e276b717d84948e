moiety_add_part(adapters
  factor_layout.cpp follow.cpp holdings.cpp ids.cpp origin.cpp pool.cpp pool_detail.cpp swap_lock.cpp)
