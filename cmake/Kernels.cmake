# Compiles a CUDA source to OUTPUT.fatbin, with machine code for each generation of GPU that this
# nvcc knows, and to OUTPUT.ptx for those to come. Further arguments are the headers that it uses.
function(vramp_compile_kernels source output)
  execute_process(COMMAND "${VRAMP_NVCC}" --list-gpu-arch OUTPUT_VARIABLE known)
  foreach(generation 75 80 90 100 110 120)
    if(known MATCHES "compute_${generation}\n")
      list(APPEND targets -gencode arch=compute_${generation},code=sm_${generation})
    endif()
  endforeach()
  # The host's compiler only preprocesses.
  set(compile "${VRAMP_NVCC}" -allow-unsupported-compiler "${source}")
  add_custom_command(OUTPUT "${output}.fatbin" "${output}.ptx" DEPENDS "${source}" ${ARGN} VERBATIM
    COMMAND ${compile} -fatbin ${targets} -o "${output}.fatbin"
    COMMAND ${compile} -ptx -arch=compute_75 -o "${output}.ptx")
endfunction()
