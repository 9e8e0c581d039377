! The same with OpenMP offload, where use_device_addr gives the device addresses. On AMD's GPUs, open "hip".
program ensemble
  use, intrinsic :: iso_fortran_env, only: real64
  use closure
  implicit none

  integer, parameter :: K = 8, members = 128, n = K*members, steps = 100
  real(real64), parameter :: F = 18, dt = 0.005_real64
  real(real64) :: X(n, 2), U(n)  ! the state, and the state half a step on
  type(closure_t) :: net
  character(len=500) :: message
  integer :: i, ring, stage, from, status

  X(:, 1) = [(3 + 5*sin(real(i, real64)**2), i=1, n)]
  !$omp target data map(tofrom: X) map(alloc: U)
  call net%open(device="cuda", stat=status, errmsg=message)  ! in the region, so on the GPU that OpenMP has chosen
  if (status /= 0) error stop trim(message)
  do stage = 1, 2*steps
    from = 2 - modulo(stage, 2)

    !$omp target data use_device_addr(X, U)
    call net%predict(X(:, from), U)
    !$omp end target data
    call net%wait()  ! OpenMP's kernels are on a stream of their own

    !$omp target teams distribute parallel do private(ring)
    do i = 1, n
      ring = i - modulo(i - 1, K)
      X(i, 3 - from) = X(i, 1) + from*dt/2*(F - X(i, from) - U(i) + X(ring + modulo(i - 2, K), from)* &
                       (X(ring + modulo(i, K), from) - X(ring + modulo(i - 3, K), from)))
    end do
  end do
  call net%close()
  !$omp end target data
  print '(2(a, f0.4))', "mean ", sum(X(:, 1))/n, ", deviation ", sqrt(sum((X(:, 1) - sum(X(:, 1))/n)**2)/n)
end program
