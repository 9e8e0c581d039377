! Online training under MPI. Each rank holds part of a travelling wave, and at each time step the network learns an
! expensive flux from that step's points. The ranks sum their gradients, so any number of them trains the same network.
!
!     make
!
!     ranks 1: error 1.0646 before training, 0.0176 after
!     ranks 2: error 1.0646 before training, 0.0176 after
program simulation
  use, intrinsic :: iso_fortran_env, only: real64
  use mpi
  use flux
  implicit none

  integer, parameter :: points = 1001, steps = 500
  real(real64), parameter :: pi = acos(-1.0_real64)
  real(real64), allocatable :: position(:), x(:, :), y(:, :)
  real(real64) :: gradient(flux_gradient_size), before, after
  type(flux_t) :: net
  character(len=256) :: checkpoint
  integer :: rank, ranks, rows, step, i, status

  call MPI_Init(status)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, status)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, status)
  position = [(2*pi*i/points, i=rank*points/ranks + 1, (rank + 1)*points/ranks)]  ! ranks may hold unequal parts
  allocate (x(2, size(position)), y(1, size(position)))

  call net%open()
  call advance(0)
  before = error()
  do step = 1, steps
    call advance(step)
    call net%gradient(x, y, gradient, rows)
    call MPI_Allreduce(MPI_IN_PLACE, gradient, size(gradient), MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, status)
    call MPI_Allreduce(MPI_IN_PLACE, rows, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, status)
    call net%apply(gradient, rows)
  end do
  after = error()

  if (rank == 0) then
    print '(a, i0, 2(a, f6.4), a)', "ranks ", ranks, ": error ", before, " before training, ", after, " after"
    call get_command_argument(1, checkpoint)
    call net%save(checkpoint)  ! Python reads it with net.restore
  end if
  call net%close()
  call MPI_Finalize(status)

contains

  ! In place of a solver: the field and its slope at one time, and the flux to be learned.
  subroutine advance(step)
    integer, intent(in) :: step
    x(1, :) = sin(position - 0.01_real64*step)
    x(2, :) = cos(3*position + 0.02_real64*step)
    y(1, :) = x(1, :)**2/2 - 0.3_real64*tanh(2*x(2, :))
  end subroutine

  ! The root mean square, over all ranks.
  real(real64) function error()
    real(real64) :: predicted(1, size(position))
    call net%predict(x, predicted)
    error = sum((predicted - y)**2)
    call MPI_Allreduce(MPI_IN_PLACE, error, 1, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, status)
    error = sqrt(error/points)
  end function
end program
