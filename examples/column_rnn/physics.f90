! The column RNN in an atmosphere model's physics loop: double-precision fields as (column, level, variable), cut into
! chunks that OpenMP threads take in any order. Each column gets the same bits as from one call for all of them.
!
!     make
!
!     mean heating  0.023095
!     columns that differ from one call: 0
program physics
  use, intrinsic :: iso_fortran_env, only: real64
  use column_rnn
  implicit none

  integer, parameter :: columns = 1000, levels = 60, chunk = 37
  real(real64), allocatable :: state(:, :, :), heating(:, :, :), all_at_once(:, :, :)
  type(column_rnn_t) :: net, mine
  integer :: first, last, i, k, v

  allocate (state(columns, levels, 10), heating(columns, levels, 2), all_at_once(columns, levels, 2))
  do concurrent(i=1:columns, k=1:levels, v=1:10)
    state(i, k, v) = sin(0.001_real64*i*v + 0.1_real64*k)
  end do
  call net%open()

  !$omp parallel private(mine, last)
  call net%share(mine)  ! working memory for this thread; the weights are shared
  !$omp do schedule(dynamic)
  do first = 1, columns, chunk
    last = min(first + chunk - 1, columns)
    call mine%predict(state(first:last, :, :), heating(first:last, :, :), points_first=.true.)
  end do
  call mine%close()
  !$omp end parallel

  call net%predict(state, all_at_once, points_first=.true.)
  call net%close()
  print '(a, f9.6)', "mean heating ", sum(heating)/size(heating)
  print '(a, i0)', "columns that differ from one call: ", count(any(any(heating /= all_at_once, 3), 2))
end program
