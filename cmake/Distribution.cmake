# Libraries come from the system. Where one is absent and apt exists, the distribution's package is unpacked into the
# build folder, which needs no root and changes nothing outside it.
set(MOIETY_PACKAGES ${PROJECT_BINARY_DIR}/packages)
list(APPEND CMAKE_PREFIX_PATH ${MOIETY_PACKAGES}/usr)

function(moiety_unpack_packages)
  list(JOIN ARGN " " names)
  set(advice "moiety needs these packages, by their Debian names: ${names}. Install them, or add the folders that hold \
them to CMAKE_PREFIX_PATH.")
  find_program(MOIETY_APT_GET apt-get)
  if(NOT MOIETY_APT_GET)
    message(FATAL_ERROR "${advice}")
  endif()

  message(STATUS "Unpacking into ${MOIETY_PACKAGES}: ${names}")
  set(apt ${MOIETY_PACKAGES}/apt)
  file(REMOVE_RECURSE ${apt})
  file(MAKE_DIRECTORY ${apt}/lists/partial ${apt}/cache ${apt}/debs)
  set(quietly WORKING_DIRECTORY ${apt}/debs RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  execute_process(COMMAND ${MOIETY_APT_GET} download ${ARGN} ${quietly})
  if(failed)
    # A fresh machine's package lists are absent or stale, and only root may update them: keep our own.
    set(own_lists -o Dir::State::Lists=${apt}/lists -o Dir::Cache=${apt}/cache)
    execute_process(COMMAND ${MOIETY_APT_GET} ${own_lists} update ${quietly})
    execute_process(COMMAND ${MOIETY_APT_GET} ${own_lists} download ${ARGN} ${quietly})
  endif()
  if(failed)
    message(FATAL_ERROR "${advice} apt-get could not download them:\n${log}")
  endif()

  file(GLOB debs ${apt}/debs/*.deb)
  foreach(deb IN LISTS debs)
    execute_process(COMMAND dpkg-deb --extract ${deb} ${MOIETY_PACKAGES} COMMAND_ERROR_IS_FATAL ANY)
  endforeach()
  file(REMOVE_RECURSE ${apt})
endfunction()
